"""The list of models, which both APIs keep at one path."""

from datetime import UTC, datetime

from outrider.server.client import Json, ModelInfo


def entry(model: ModelInfo, created: int, *, for_anthropic: bool) -> Json:
    if for_anthropic:
        return {
            "type": "model",
            "id": model.name,
            "display_name": model.name,
            "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": model.max_context,
        }
    return {
        "object": "model",
        "id": model.name,
        "created": created,
        "owned_by": "outrider",
        "max_model_len": model.max_context,  # where clients of vLLM look for it
        "input_modalities": ["text", "image"] if model.sees_images else ["text"],
    } | ({"capabilities": model.capabilities} if model.capabilities else {})


def listing(models: list[ModelInfo], created: int, *, for_anthropic: bool) -> Json:
    data = [entry(model, created, for_anthropic=for_anthropic) for model in models]
    if for_anthropic:
        first, last = (models[0].name, models[-1].name) if models else (None, None)
        return {"data": data, "has_more": False, "first_id": first, "last_id": last}
    return {"object": "list", "data": data}
