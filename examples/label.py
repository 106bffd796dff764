"""Label reviews with a pydantic schema: python examples/label.py MODEL"""

import csv
import sys
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from batchmill import Client


class Label(BaseModel):
    sentiment: Literal["positive", "negative", "mixed"]
    would_return: bool


with Path(__file__).with_name("reviews.csv").open(encoding="utf-8", newline="") as file:
    requests = [
        {"custom_id": row["id"], "messages": [{"role": "user", "content": f"Label: {row['text']}"}]}
        for row in csv.DictReader(file)
    ]

with Client() as client:
    batch = client.submit(
        requests, model=sys.argv[1], response_format=Label, schema_in_prompt=True, temperature=0
    )
    for result in batch.as_completed():
        print(result.custom_id, result.parsed or result.error)  # `parsed` is a Label
