"""`vllm serve` on loopback, over the stand-in's engine. Use it with the `vllm` fixture."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Client
from urllib.parse import urlsplit
from uuid import uuid4

import torch

FROM_GENERATION_CONFIG = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
SAMPLING = {*FROM_GENERATION_CONFIG, "presence_penalty", "frequency_penalty", "seed", "logprobs"}
SAMPLING |= {"max_tokens", "stop_token_ids", "ignore_eos"}
FIELDS = SAMPLING | {"prompt", "stream", "return_token_ids", "cache_salt"}
ROUTES = {"GET /health", "GET /v1/models", "POST /v1/completions"}
DEVELOPMENT_ROUTES = {
    "GET /server_info",
    "GET /get_world_size",
    "POST /init_weight_transfer_engine",
    "POST /start_weight_update",
    "POST /update_weights",
    "POST /finish_weight_update",
    "POST /reset_prefix_cache",
}


class VllmServer(ThreadingHTTPServer):
    """`faults` holds whatever it refused. With `busy`, a request keeps the prefix cache in use."""

    request_queue_size = 128

    def __init__(
        self,
        folder,
        logprobs_mode="processed_logprobs",
        max_model_len=None,
        backend="nccl",
        development=True,
        busy=False,
    ):
        from vllm.v1.engine.llm_engine import LLMEngine

        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.engine = LLMEngine._load(folder, max_model_len, 256, logprobs_mode)
        self.routes = ROUTES | DEVELOPMENT_ROUTES if development else ROUTES
        self.backend, self.busy, self.updating = backend, busy, False
        self.lock, self.outputs, self.faults = threading.Lock(), {}, []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if f"{self.command} {path}" not in self.server.routes:
            return self._send(404, {"detail": "Not Found"})
        try:
            if path == "/v1/completions":
                return self._complete(**body)
            return self._send(200, getattr(self, path.rpartition("/")[2])(**body) or {})
        except ConnectionError:
            return None
        except Exception as error:
            self.server.faults.append(error)
            return self._send(400, {"error": {"message": repr(error)}})

    do_POST = do_GET

    def log_message(self, *_):
        pass

    def health(self):
        pass

    def models(self):
        return {"data": [{"id": "served"}]}

    def server_info(self):
        assert self.path.endswith("?config_format=json")
        transfer = self.server.backend and {"backend": self.server.backend}
        model = vars(self.server.engine.model_config)
        return {"vllm_config": {"model_config": model, "weight_transfer_config": transfer}}

    def get_world_size(self):
        return {"world_size": 1}

    def init_weight_transfer_engine(self, init_info):
        assert init_info["master_address"] == "127.0.0.1"
        for _ in range(1000):
            try:
                self.server.trainer = Client(("127.0.0.1", init_info["master_port"]))
                return
            except ConnectionRefusedError:
                time.sleep(0.01)
        raise TimeoutError("the trainer never joined")

    def start_weight_update(self):
        assert not self.server.updating
        self.server.updating = True

    def update_weights(self, update_info):
        assert self.server.updating
        described = (update_info[key] for key in ("names", "dtype_names", "shapes"))
        for name, dtype, shape in zip(*described, strict=True):
            raw = bytearray(self.server.trainer.recv_bytes())
            tensor = torch.frombuffer(raw, dtype=getattr(torch, dtype)).view(shape)
            self.server.engine._load_weights([(name, tensor)])

    def finish_weight_update(self):
        assert self.server.updating
        self.server.updating = False

    def reset_prefix_cache(self):
        return {"success": not self.server.busy and self.server.engine.reset_prefix_cache()}

    def _complete(self, prompt, stream, return_token_ids=None, cache_salt=None, **values):
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        server, engine, name = self.server, self.server.engine, uuid4().hex
        assert stream and values.keys() <= SAMPLING
        assert not server.updating, "sampled from half-sent weights"
        own = engine._model.generation_config.to_diff_dict()
        values = {key: own[key] for key in FROM_GENERATION_CONFIG if key in own} | values
        params = SamplingParams(**values, output_kind=RequestOutputKind.DELTA)
        assert len(prompt) + params.max_tokens <= engine.model_config.max_model_len
        with server.lock:
            server.outputs[name] = []
            engine.add_request(name, tokens_input(prompt, cache_salt=cache_salt), params)
        self.send_response(200)
        self.end_headers()
        try:
            for new in self._deltas(name):
                logprobs = new.logprobs and {
                    "token_logprobs": [top[t].logprob for top in new.logprobs for t in top]
                }
                choice = {"logprobs": logprobs, "finish_reason": new.finish_reason}
                choice["token_ids"] = new.token_ids if return_token_ids else None
                self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")
        finally:
            with server.lock:
                engine.abort_request([name])

    def _deltas(self, name):
        """Whichever request has nothing to send steps the engine for all."""
        server, own = self.server, self.server.outputs[name]
        while True:
            with server.lock:
                while not own:
                    for output in server.engine.step():
                        server.outputs[output.request_id] += output.outputs
            yield (new := own.pop(0))
            if new.finish_reason:
                return

    def _send(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())
