"""The fields of OpenAI, vLLM and llama.cpp that a request does not have."""

from batchmill.request.values import Idle

# Accepted and left out. At any other value they would change the reply, and are refused.
IDLE: Idle = {
    "user": None,
    "safety_identifier": None,
    "store": None,
    "service_tier": None,
    "prompt_cache_key": None,
    "prompt_cache_options": None,
    "prompt_cache_retention": None,
    "cache_prompt": None,
    "cache_salt": None,
    "prediction": None,
    "stream_options": None,
    "parallel_tool_calls": None,
    "guided_decoding_backend": None,
    "stream": (False,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "moderation": (),
    "web_search_options": (),
    "verbosity": ("medium",),
    "best_of": (1,),
    "suffix": ("",),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
}

# Names that other programs use, and that spelling alone would not lead from.
SYNONYMS = {
    "n_predict": "max_tokens",
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "n_probs": "top_logprobs",
    "stop_sequences": "stop",
    "grammar": "guided_grammar",
    "json_schema": "guided_json",
    "input": "prompt",
}
