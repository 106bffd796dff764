"""Ask each question several times, and keep the commonest answer: majority_vote.py MODEL"""

import sys

import pandas as pd

import batchmill

questions = pd.DataFrame({"country": ["France", "Japan", "Italy"]})
batch = batchmill.run(
    questions,
    model=sys.argv[1],
    template="What is the capital of {{ country }}? Answer with one word.",
    guided_choice=["Paris", "Tokyo", "Rome", "Madrid"],
    n=7,
    seed=1,
)
replies = batch.to_pandas()  # seven rows for each question
print(replies.groupby("country")["text"].agg(lambda votes: votes.mode()[0]).to_csv())
