"""Keep the labels that the model is sure of: label_with_threshold.py MODEL"""

import sys
from pathlib import Path

import batchmill

THRESHOLD = 0.7

reviews = batchmill.run(
    Path(__file__).with_name("reviews.csv"),
    model=sys.argv[1],
    template="Review: {{ text }}\nIs this review Positive or Negative?",
    guided_choice=["Positive", "Negative"],
    choice_probabilities=True,
    temperature=0,
).to_pandas()

# The input has a column `text`, so the reply is in `reply_text`.
is_sure = reviews[["p_Positive", "p_Negative"]].max(axis=1) >= THRESHOLD
reviews["label"] = reviews["reply_text"].where(is_sure, "unsure")
print(reviews[["id", "label", "p_Positive"]].to_csv(index=False, float_format="%.2f"))
