"""One attempt through litellm, whose errors are translated back to what the provider sent."""

import os

from metaharness.models.hosted.endpoint import Endpoint
from metaharness.models.hosted.wire import Json


class LiteLLMClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    async def send(self, body: Json) -> Json:
        os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or it fetches a price list
        os.environ.setdefault("LITELLM_MODE", "PRODUCTION")  # or it loads any .env that it finds
        import litellm

        litellm.suppress_debug_info = True
        reply = await litellm.acompletion(
            **body,
            api_key=self.endpoint.key,
            api_base=self.endpoint.base_url,
            timeout=self.endpoint.timeout,
            max_retries=0,
        )
        return dict(reply.model_dump())

    async def close(self) -> None:
        pass
