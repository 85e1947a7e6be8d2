"""An autoencoder whose second encoder pass trains the decoder, but not the encoder.

A consistency loss asks that a reconstruction encode to the code that it came from. The encoder is
the judge there, and must not learn to go easy on the decoder. `optimgr.detached` lets the gradient
through it without a copy of its weights.
"""

import torch
from torch import nn
from torch.nn.functional import mse_loss

import optimgr


def main() -> None:
    torch.manual_seed(0)
    data = torch.randn(512, 4) @ torch.randn(4, 32) / 2
    encoder = nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 4))
    decoder = nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 32))
    model = nn.ModuleDict({"encoder": encoder, "decoder": decoder})
    manager = optimgr.OptimizerManager(torch.optim.Adam(model.parameters(), lr=3e-3), model)
    judge = optimgr.detached(encoder)  # Made once; it always runs the current weights.

    def consistency(code: torch.Tensor) -> torch.Tensor:
        code = code.detach()
        return mse_loss(judge(decoder(code)), code)

    steps, losses = 200, []
    for step in range(1, steps + 1):
        code = encoder(data)
        rebuilt, agreed = mse_loss(decoder(code), data), consistency(code)
        (rebuilt + agreed).backward()
        manager.step()
        manager.zero_grad()
        losses.append(rebuilt.item())
        if step == 1 or step % 50 == 0:
            print(f"step {step:3}: reconstruction {rebuilt:.4f}, consistency {agreed:.4f}")

    assert losses[-1] < losses[0] / 10
    assert encoder[1].num_batches_tracked == steps, "the second pass must not count as a batch"
    assert torch.equal(judge(data), encoder(data))

    consistency(encoder(data)).backward()
    assert all(p.grad is not None for p in decoder.parameters())
    assert all(p.grad is None for p in encoder.parameters())
    print("The consistency loss reaches every decoder weight and no encoder weight.")


if __name__ == "__main__":
    main()
