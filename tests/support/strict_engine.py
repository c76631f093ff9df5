"""The simulator, with the demands that vLLM and SGLang make of whoever starts and calls them."""

import asyncio
import json
import os
import sys
from itertools import pairwise

from aiohttp import web

from workers.engine.settings import Settings
from workers.serving import simulator

flags, env = dict(pairwise(sys.argv)), os.environ
transfer = json.loads(flags.get("--kv-transfer-config", "{}"))
ADMIN_ROUTES = ("/start_profile", "/stop_profile", "/flush_cache")
state = {"local_compute": 0, "external_kv_transfer": 0, "first": None}
simulate = simulator._Server.answer


async def answer(server, request):
    key = (
        env.get("SGLANG_ADMIN_API_KEY") if request.path in ADMIN_ROUTES else flags.get("--api-key")
    )
    is_guarded = request.path in ADMIN_ROUTES or (key and request.path.startswith("/v1/"))
    if is_guarded and request.headers.get("Authorization") != f"Bearer {key}":
        return web.json_response({"error": "Unauthorized"}, status=401)
    if request.path in ADMIN_ROUTES or request.path == "/reset_prefix_cache":
        print("called", request.path_qs, flush=True)
        is_sglang = "--model-path" in flags
        return web.json_response(
            {}, status=200 if is_sglang == (request.path in ADMIN_ROUTES) else 404
        )
    if request.path == "/metrics":
        name = "vllm:prompt_tokens_by_source_total"
        own = "".join(f'{name}{{source="{s}"}} {state[s]}\n' for s in list(state)[:2])
        return web.Response(text=server._service.metrics() + own)
    if request.path == "/v1/chat/completions":
        state["first"] = state["first"] or asyncio.create_task(
            asyncio.sleep(float(env.get("COMPILING_S", 0)))
        )
        await state["first"]
        asked = (await request.json()).get("kv_transfer_params") or {}
        moved = asked.get("do_remote_prefill") and "remote_bootstrap_addr" in asked
        state["external_kv_transfer" if moved else "local_compute"] += 1
    return await simulate(server, request)


async def bootstrap():
    """Mooncake's, where the router asks for the engine's id."""
    app = web.Application()
    app.router.add_get("/query", lambda _: web.json_response({"0": {"engine_id": "e"}}))
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, flags["--host"], int(env["VLLM_MOONCAKE_BOOTSTRAP_PORT"])).start()


async def main():
    if transfer.get("kv_connector") == "MooncakeConnector":
        await bootstrap()
    await simulator._listen(flags["--host"], int(flags["--port"]), Settings())


simulator._Server.answer = answer
asyncio.run(main())
