"""Times a decoding step of `transformers`, as `conversion.py speed` times ours, in PyTorch."""

import json
import statistics
import time

import click
import torch
from transformers import AutoModelForCausalLM, DynamicCache


@click.command(help=__doc__)
@click.argument("name")
@click.option("--batch", default=8, show_default=True)
@click.option("--cached", default=4096, show_default=True)
@click.option("--steps", default=8, show_default=True)
def main(name: str, batch: int, cached: int, steps: int) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, cache = model.config, DynamicCache(config=model.config)
    shape = (batch, config.num_key_value_heads, cached, config.head_dim)
    for layer in range(config.num_hidden_layers):
        cache.update(torch.randn(shape), torch.randn(shape), layer)
    tokens, seconds = torch.ones(batch, 1, dtype=torch.long), []
    with torch.inference_mode():
        for _ in range(1 + steps):  # The first warms up.
            started = time.perf_counter()
            tokens = model(tokens, cache=cache).logits.argmax(-1)
            seconds.append(time.perf_counter() - started)
    if cache.get_seq_length() != cached + 1 + steps:  # An unknown argument is silently ignored.
        raise click.ClickException("transformers did not decode with the cache that it was given")
    click.echo(json.dumps({"step_ms": 1000 * statistics.median(seconds[1:])}))


if __name__ == "__main__":
    main()
