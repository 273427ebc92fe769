"""LiteLLM must know an overflow from other errors, as agents compact their history on it."""

import os

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # it is read at import, which would otherwise download a table

import litellm

litellm.suppress_debug_info = True
for model, base in [("openai/any", "http://127.0.0.1:8000/v1"), ("anthropic/any", "http://127.0.0.1:8000")]:
    request = {"model": model, "api_base": base, "api_key": "none", "max_tokens": 64}
    reply = litellm.completion(messages=[{"role": "user", "content": "Hello"}], **request)
    assert reply.choices[0].message.content.startswith("Hello"), reply
    for stream in (False, True):
        try:
            list(
                litellm.completion(messages=[{"role": "user", "content": "one two " * 3000}], stream=stream, **request)
            )
        except litellm.ContextWindowExceededError:
            print(f"{model}, stream={stream}: ContextWindowExceededError")
        else:
            raise AssertionError("The long prompt was taken.")
