"""`batchmill count`."""

import sys

from batchmill.cli.terminal import counted, say
from batchmill.formats.batch_input import InputFile
from batchmill.formats.batch_output import json_line
from batchmill.request import Request
from batchmill.store.spool import Spool
from batchmill_worker.counting import open_prompt_builder
from batchmill_worker.executor.errors import JobError


def count_file(source: InputFile, model: str, chat_template: str | None) -> bool:
    """Print a line for each request, then the totals. False if a prompt could not be built."""
    total = longest = refused = 0
    with Spool() as spool:
        source.read(spool.add)
        with open_prompt_builder(model, chat_template) as prompts:
            for row in (row for chunk in spool.chunks() for row in chunk):
                line: dict[str, object] = {"custom_id": row.custom_id, "prompt_tokens": None}
                try:
                    count = len(prompts.build(Request.model_validate_json(row.body)).tokens)
                except JobError as error:
                    line["error"] = error.failure.model_dump()
                    refused += 1
                else:
                    line["prompt_tokens"] = count
                    total, longest = total + count, max(longest, count)
                sys.stdout.buffer.write(json_line(line))
        sys.stdout.flush()
        requests = counted(spool.counts.total() - refused, "request")
    say(f"{counted(total, 'prompt token')} in {requests}; the longest has {longest:,}")
    if refused:
        say(f"{counted(refused, 'request')} could not be counted")
    return not refused
