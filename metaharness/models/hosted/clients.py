"""One attempt through an SDK: JSON in, JSON or a `ModelError` out.

Each SDK is imported, and its client made, on the first call. Bodies go through `post`, which skips
the SDK's typed models. Its exceptions hold requests and echoed keys, so they are never chained.
"""

from typing import TYPE_CHECKING, Any, Protocol, cast

import msgspec

from metaharness.models.hosted.endpoint import Endpoint
from metaharness.models.hosted.wire import Json

if TYPE_CHECKING:
    import anthropic
    import openai

CONNECT_TIMEOUT = 10.0
LONGEST_UNSTREAMED = 21_333  # tokens; the Anthropic SDK demands a stream for more


class Client(Protocol):
    endpoint: Endpoint

    async def send(self, body: Json) -> Json: ...

    async def close(self) -> None: ...


def _options(sdk: Any, endpoint: Endpoint) -> dict[str, Any]:
    """What both official SDKs are built with. Only --concurrency limits the connections."""
    import httpx2

    return {
        "api_key": endpoint.key,
        "base_url": endpoint.base_url,
        "max_retries": 0,
        "timeout": sdk.Timeout(endpoint.timeout, connect=min(CONNECT_TIMEOUT, endpoint.timeout)),
        "http_client": sdk.DefaultAioHttpClient(limits=httpx2.Limits(max_connections=1 << 20)),
    }


class OpenAIClient:
    def __init__(self, endpoint: Endpoint, path: str) -> None:
        self.endpoint, self._path = endpoint, path
        self._sdk: openai.AsyncOpenAI | None = None

    async def send(self, body: Json) -> Json:
        import aiohttp
        import openai

        self._sdk = self._sdk or openai.AsyncOpenAI(**_options(openai, self.endpoint))
        try:
            content = msgspec.json.encode(body)
            return cast(Json, await self._sdk.post(self._path, content=content, cast_to=object))
        except openai.APIStatusError as error:
            headers = error.response.headers
            raise self.endpoint.rejected(error.status_code, error.body, headers) from None
        except (openai.APIConnectionError, aiohttp.ClientError) as error:
            raise self.endpoint.lost(error) from None
        except ValueError as error:
            raise self.endpoint.malformed(error) from None

    async def close(self) -> None:
        sdk, self._sdk = self._sdk, None
        if sdk:
            await sdk.close()


class AnthropicClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._sdk: anthropic.AsyncAnthropic | None = None

    async def send(self, body: Json) -> Json:
        import aiohttp
        import anthropic
        import httpx2

        self._sdk = self._sdk or anthropic.AsyncAnthropic(**_options(anthropic, self.endpoint))
        try:
            if body["max_tokens"] <= LONGEST_UNSTREAMED:
                return cast(Json, await self._sdk.post("/v1/messages", body=body, cast_to=object))
            async with self._sdk.messages.stream(
                model=body["model"], max_tokens=body["max_tokens"], messages=[], extra_body=body
            ) as stream:
                return (await stream.get_final_message()).to_dict(mode="json", warnings=False)
        except anthropic.APIStatusError as error:
            headers = error.response.headers
            raise self.endpoint.rejected(error.status_code, error.body, headers) from None
        except (anthropic.APIConnectionError, httpx2.HTTPError, aiohttp.ClientError) as error:
            raise self.endpoint.lost(error) from None
        except (ValueError, LookupError, RuntimeError, AssertionError) as error:
            # The SDK raises these for a body that is not JSON, and for missing events.
            raise self.endpoint.malformed(error) from None

    async def close(self) -> None:
        sdk, self._sdk = self._sdk, None
        if sdk:
            await sdk.close()
