"""Runs in OpenVINO's own environment: a plan as JSON on stdin, and the seconds and tokens back."""

import json
import sys
import time


def main() -> None:
    import numpy as np
    import openvino
    import openvino_genai as genai

    plan = json.load(sys.stdin)
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.cache_size = plan["cache_gb"]
    scheduler.max_num_batched_tokens = plan["step_tokens"]
    properties = {"INFERENCE_NUM_THREADS": plan["threads"], "KV_CACHE_PRECISION": plan["kv_type"]}
    pipeline = genai.ContinuousBatchingPipeline(plan["model"], scheduler, "CPU", properties)

    def add(number, tokens, fields):
        config = genai.GenerationConfig()
        config.set_eos_token_id(plan["end_token"])
        if schema := fields.pop("schema", None):
            config.structured_output_config = genai.StructuredOutputConfig(json_schema=schema)
        for name, value in fields.items():
            setattr(config, name, value)
        return pipeline.add_request(number, openvino.Tensor(np.array([tokens], np.int64)), config)

    # Its first step compiles kernels, which belongs to loading.
    warm_up = add(len(plan["requests"]), [1, 2, 3], {"max_new_tokens": 2})
    while pipeline.has_non_finished_requests():
        pipeline.step()
    warm_up.read_all()
    print("loaded", flush=True)

    # A request finds only the prefixes that were computed before it was added.
    waiting, running, generated = list(enumerate(plan["requests"]))[::-1], [], 0
    start = time.perf_counter()
    while waiting or running:
        while waiting and len(running) < plan["in_flight"]:
            number, (tokens, fields) = waiting.pop()
            running.append(add(number, tokens, fields))
        pipeline.step()
        for handle in [h for h in running if h.get_status() != genai.GenerationStatus.RUNNING]:
            if handle.get_status() != genai.GenerationStatus.FINISHED:
                sys.exit(f"a request ended as {handle.get_status()}")
            generated += sum(len(output.generated_ids) for output in handle.read_all())
            running.remove(handle)
    print(json.dumps([time.perf_counter() - start, generated]))


if __name__ == "__main__":
    main()
