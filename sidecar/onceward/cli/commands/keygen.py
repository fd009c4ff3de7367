from pathlib import Path

import click

from onceward.cli.output import print_json, say
from onceward.transport.signing import ROLES, Role, SigningKey


@click.command("keygen")
@click.argument("name")
@click.option("--role", "roles", type=click.Choice(ROLES), multiple=True, required=True)
@click.option("--out", type=click.Path(path_type=Path), help="[default: NAME.key]")
def command(name: str, roles: tuple[Role, ...], out: Path | None) -> None:
    """Make a signing key, and print its public half as an item for the keyring."""
    key = SigningKey.generate(name)
    out = out or Path(f"{Path(name).name}.key")
    key.save(out)
    say(f"The private key is in {out}. Add this under `keys:` in the keyring:", err=True)
    print_json(key.keyring_entry(roles))
