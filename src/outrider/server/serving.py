"""What the routes of one server share."""

from collections.abc import Callable

from fastapi import Response

from outrider.server.client import Json, ModelClient, PoolingRequest
from outrider.server.defaults import Defaults
from outrider.server.metrics import Metrics
from outrider.server.offload import Offload
from outrider.server.options import ServerOptions
from outrider.server.pooling_response import PoolingResponse
from outrider.server.protocols.encoding import Encoder
from outrider.server.response import Admission, GenerationResponse
from outrider.server.served import ServedModels
from outrider.service import GenerationRequest, Pooled


class Serving:
    """A server's models and settings. A route gets its model from `models`, and answers with `generate` or `pool`."""

    def __init__(self, models: ServedModels, options: ServerOptions, defaults: Defaults) -> None:
        self.models, self.options, self.defaults = models, options, defaults
        self.metrics, self._offload = Metrics(models.engine_label), Offload()
        self._admissions: dict[str, Admission] = {}  # one model's full queue refuses no request to another

    def generate(self, model: ModelClient, request: GenerationRequest, encoder: Encoder) -> Response:
        return GenerationResponse(request, encoder, model, self._admission(model), self.metrics, self._offload)

    def pool(self, model: ModelClient, request: PoolingRequest, answer: Callable[[Pooled], Json]) -> Response:
        return PoolingResponse(request, answer, model, self._admission(model), self.metrics, self._offload)

    def _admission(self, model: ModelClient) -> Admission:
        info = model.model_info
        return self._admissions.setdefault(info.name, Admission(info.max_seqs + self.options.max_queue))
