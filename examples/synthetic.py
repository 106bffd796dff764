"""Write exercises, four samples for each topic: python examples/synthetic.py MODEL > out.jsonl"""

import json
import sys

from batchmill import Client

TOPICS = ["fractions", "photosynthesis", "the water cycle"]

requests = (
    {
        "messages": [{"role": "user", "content": f"Ask one quiz question about {topic}."}],
        "metadata": {"topic": topic},
    }
    for topic in TOPICS
)
with Client() as client:
    batch = client.submit(requests, model=sys.argv[1], n=4, seed=1, max_tokens=64, stop="\n")
    for result in batch.as_completed():
        # Replies that were cut off, and repeats, make poor training data.
        whole = {choice.text.strip() for choice in result.choices if choice.finish_reason == "stop"}
        for question in sorted(whole - {""}):
            print(json.dumps({**result.metadata, "question": question}))
