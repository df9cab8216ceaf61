"""A web app that serves a policy while it is being trained, all on the app's own loop.

uvicorn --app-dir examples fastapi_app:app
curl localhost:8000/act -H 'content-type: application/json' -d '[0, 0, 0.1, 0]'
"""

import asyncio
import contextlib

import numpy as np
from fastapi import FastAPI, HTTPException
from script_after import episode, net, update

import asyncrl


async def train(policy):
    while True:
        episodes = await asyncio.gather(*(episode(policy) for _ in range(32)))
        await asyncio.to_thread(update, episodes)
        await policy.publish(net.state_dict())


@contextlib.asynccontextmanager
async def lifespan(app):
    async with asyncrl.Server() as server, asyncrl.connect(server) as client:
        server.bind("policy", asyncrl.TorchModel(net))
        app.state.policy = client.model("policy")
        async with asyncio.TaskGroup() as tasks:
            training = tasks.create_task(train(app.state.policy))
            yield
            training.cancel()


app = FastAPI(lifespan=lifespan)


@app.post("/act")
async def act(observation: list[float]):
    """Requests share batches with the training episodes, and a bad one fails alone."""
    try:
        logits, version = await app.state.policy.stamped(np.float32(observation))
    except asyncrl.RemoteError as error:
        raise HTTPException(422, str(error).partition("\n")[0]) from None
    return {"action": int(logits.argmax()), "version": version}
