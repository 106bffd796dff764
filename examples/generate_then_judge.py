"""Write answers, and then have the model grade them: generate_then_judge.py MODEL"""

import sys
from pathlib import Path

import batchmill

model = sys.argv[1]
questions = Path(__file__).with_name("questions.csv")
answers = batchmill.run(
    questions, model=model, template="Answer briefly. {{ question }}", max_tokens=24, limit=3
).to_pandas()

# Run this script again with a larger `limit`, and both stages do only the new rows.
graded = batchmill.run(
    answers[["id", "question", "text"]].rename(columns={"text": "answer"}),
    model=model,
    template="Question: {{ question }}\nAnswer: {{ answer }}\nGrade the answer from 1 to 5.",
    schema={"type": "integer", "minimum": 1, "maximum": 5},
    temperature=0,
).to_pandas()
print(graded[["id", "parsed"]].rename(columns={"parsed": "grade"}).to_csv(index=False))
