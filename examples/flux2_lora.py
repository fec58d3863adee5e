"""Train a LoRA on FLUX.2 with the GPUs that are here. Weights for which they have no room stream from the host.

    python examples/flux2_lora.py                                          # toy size, no download
    python examples/flux2_lora.py --memory 1200KiB                         # the toy, made to stream
    python examples/flux2_lora.py --model FLUX.2-dev --data photos --fp8   # the real model, split over all GPUs

With `torchrun --nproc-per-node 2` in place of `python`, each of two GPUs trains a replica on its own images.

This script plans and streams by itself. To run a trainer that you did not write, use `autoplace run`.

The placement code is `load_encoders` in flux2_trainer/encoding.py and `place` in flux2_trainer/transformer.py.
"""

import tempfile

import captioned_images
import torch
import toy_flux2
from flux2_trainer import encoding, flags, replicas, saves, training, transformer
from tqdm import tqdm

import autoplace
from autoplace.testing import simulate


def say(text):
    if replicas.rank() == 0:
        print(text, flush=True)


def choose_devices(options):
    count = torch.accelerator.device_count() if torch.accelerator.is_available() else 0
    wanted = 1 if options.model else max(2, replicas.count())
    if count >= wanted:
        kind = torch.accelerator.current_accelerator().type
        return f"Running on {', '.join(f'{kind}:{index}' for index in range(count))}."
    if options.model:
        raise SystemExit(
            f"error: --model needs a GPU, and torch {torch.__version__} finds none. `autoplace check` says why. "
            "On Windows, pip's default torch has no GPU support: see the README."
        )
    simulate(wanted)
    return f"Found {count} of {wanted} GPUs. Running on {wanted} simulated devices, which compute on the CPU."


def summary_of(crossings):
    count, mebibytes = sum(copy.count for copy in crossings), sum(copy.bytes for copy in crossings) / 2**20
    return f"A forward pass makes {count} copies between devices, of {mebibytes:.1f} MiB in all. --trace lists them."


def run(options, pairs):
    samples = encoding.samples_of(pairs, options)
    model = transformer.load(options)
    inputs, _ = training.noisy_inputs(samples[0], torch.Generator())
    say(transformer.place(model, inputs, options))
    optimizer = training.optimizer_of(model, options)
    done = saves.resume(model, optimizer, options) if options.resume else 0

    with autoplace.trace() as crossings, torch.no_grad():
        training.loss_of(model, samples[0], torch.Generator())
    say(f"What crossed in one forward pass:\n{crossings}" if options.trace else summary_of(crossings))

    before, leads = training.evaluate(model, samples), replicas.rank() == 0
    steps = training.train(model, optimizer, samples, options, done)
    progress = tqdm(steps, "training", max(options.steps, done), initial=done, disable=not leads)
    for done, loss in progress:
        progress.set_postfix(loss=f"{loss:.4f}", refresh=False)
        if leads and done % options.save_every == 0 and done < options.steps:
            saves.save(model, optimizer, done, options)
    if leads:
        saves.save(model, optimizer, done, options)
    say(f"Loss at fixed noise: {before:.4f} before, {training.evaluate(model, samples):.4f} after.")
    say(f"Saved the adapter after {done} steps. Load it with pipe.load_lora_weights({str(options.output)!r}).")


def checked_pairs(options, scratch):
    """Fails now, not after hours of training."""
    try:
        if options.model:
            flags.check_model_folder(options.model)
        pairs = captioned_images.find(options.data or toy_flux2.write_pictures(scratch))
        if options.resume:
            saves.check_resumable(options)
        elif (options.output / saves.STATE).exists():
            say(f"This run will replace the one in {options.output}. To go on from that one, stop and add --resume.")
        for folder in (options.output, options.cache):
            folder.mkdir(parents=True, exist_ok=True)
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None
    except OSError as error:
        raise SystemExit(f"error: cannot use {error.filename} ({error.strerror}). Choose another path.") from None
    return pairs


def main(arguments=None):
    options = flags.parse(arguments, __doc__)
    with tempfile.TemporaryDirectory() as scratch:
        pairs = checked_pairs(options, scratch)
        say(choose_devices(options))
        try:
            with replicas.joined():
                run(options, pairs)
        except autoplace.DoesNotFitError as error:
            smaller = "a lower --resolution or --rank" if options.fp8 else "--fp8"
            raise SystemExit(f"error: {error}\nWith this script, try {smaller}.") from None
        except autoplace.PlacementError as error:
            raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
