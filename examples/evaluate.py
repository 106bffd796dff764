"""Score a model on questions with known answers: python examples/evaluate.py MODEL"""

import sys

from batchmill import Client

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Palau": "Ngerulmud"}

with Client() as client:
    questions = (f"What is the capital of {country}?" for country in CAPITALS)
    batch = client.submit(questions, model=sys.argv[1], temperature=0, max_tokens=24)
    batch.wait()
    replies = batch.to_arrow()["text"].to_pylist()  # in input order; None where a job failed

right = 0
for answer, reply in zip(CAPITALS.values(), replies, strict=True):
    right += (is_right := answer in (reply or ""))
    print(f"{'right' if is_right else 'wrong'}: {answer}: {reply!r}")
print(f"score: {right}/{len(CAPITALS)}")
