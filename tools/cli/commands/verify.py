"""`tapgate verify`."""

from pathlib import Path

import click

from tapgate.gates.report.text import printable
from tapgate.model.errors import BadInput
from tapgate.refsets.defaults import REFSET
from tapgate.refsets.store.manifest import Manifest, info_as_json
from tapgate.refsets.store.verify import verify_set
from tapgate.tools.cli.console import print_json
from tapgate.tools.cli.options import PATH, json_option


@click.command("verify")
@click.argument("folder", metavar="[DIR]", type=PATH, default=REFSET)
@click.option("-m", "--model", "path", type=PATH, help="Also check that the set was made from this GGUF file.")
@click.option("-md", "--model-draft", "draft", type=PATH, help="GGUF file that holds the NextN layer.")
@json_option
def command(folder: Path, path: Path | None, draft: Path | None, as_json: bool) -> None:
    """Check a set's manifest and hashes. With no DIR, check the embedded set."""
    from tapgate.model.file import open_model

    if draft and not path:
        raise BadInput("-md needs the model too: give it with -m")
    show_set(folder, verify_set(folder, open_model(path, draft).identity() if path else None), "verified", as_json)


def show_set(folder: Path, manifest: Manifest, done: str, as_json: bool) -> None:
    """Say what a whole set holds."""
    info, steps, checksums = manifest.info, manifest.steps, manifest.checksums or {}
    size, tapped = sum(checksum.bytes for checksum in checksums.values()), sum(step.tapped for step in steps)
    if as_json:
        counts = {"steps": len(steps), "tapped_steps": tapped, "files": len(checksums), "bytes": size}
        found = {"verdict": "pass", "path": str(folder), "identity": manifest.identity}
        print_json(found | info_as_json(info) | counts)
        return
    producer = info.producer
    lines = [
        f"{done} {folder}: {len(steps)} steps ({tapped} tapped), {len(checksums)} files, {size / 1e6:,.1f} MB",
        f"  producer  {', '.join(filter(None, (producer.name, producer.backend, producer.build)))}",
        f"  model     {info.model or 'not declared'}",
        f"  set       {manifest.identity}",
    ]
    click.echo("\n".join(map(printable, lines)))
