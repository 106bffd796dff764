"""Show the newest batch in a SQLite database: python examples/query.py batchmill.db"""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path

QUERY = """
SELECT custom_id, finish_reason, prompt_tokens, completion_tokens, substr(text, 1, 48) AS text
FROM results
WHERE batch_id = (SELECT max(batch_id) FROM results)
ORDER BY job_id
"""
ROW = "{!s:<12}{!s:<8}{:>7}{:>12}  {}"

with closing(sqlite3.connect(f"{Path(sys.argv[1]).absolute().as_uri()}?mode=rw", uri=True)) as db:
    print(QUERY)
    print(ROW.format("custom_id", "finish", "prompt", "completion", "text"))
    for *columns, text in db.execute(QUERY):
        print(ROW.format(*columns, repr(text)))
