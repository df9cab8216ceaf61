"""A network behind LitServe, for serving.py: litserve_peer.py NETWORK WAIT PORT MAX_BATCH."""

import base64
import sys

import litserve
import numpy as np
from workloads import ROWS, forward


class Api(litserve.LitAPI):
    """A row travels as its bytes in base64, which is far quicker than a list of numbers."""

    def __init__(self, name, **options):
        super().__init__(**options)
        self.name = name

    def setup(self, device):
        self.forward = forward(self.name)

    def decode_request(self, request):
        like = ROWS[self.name]
        return np.frombuffer(base64.b64decode(request["row"]), like.dtype).reshape(like.shape)

    def batch(self, rows):
        return np.stack(rows)

    def predict(self, batch):
        return self.forward(batch)

    def encode_response(self, output):
        return output.tolist()


if __name__ == "__main__":
    name, wait, port, max_batch = sys.argv[1:]
    api = Api(name, max_batch_size=int(max_batch), batch_timeout=float(wait))
    server = litserve.LitServer(api, accelerator="cpu", fast_queue=True)
    server.run(host="127.0.0.1", port=int(port), log_level="error", generate_client_file=False)
