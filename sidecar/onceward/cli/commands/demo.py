import click


@click.command("demo")
@click.option(
    "--console",
    is_flag=True,
    help="Then keep a sidecar running, with actions in its console that need an operator.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    help="The console's port on 127.0.0.1. [default: a free one]",
)
def command(console: bool, port: int) -> None:
    """Charge cards at a local provider that loses replies, with Onceward and without.

    It needs no server, and leaves nothing behind. The exit status is 1 if a receipt disagrees
    with the provider's ledger.
    """
    from onceward.demo.show import run

    raise click.exceptions.Exit(run(console, port))
