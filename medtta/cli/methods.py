import typer


def command() -> None:
    """List the adaptation methods."""
    from medtta.methods.registry import METHODS

    width = max(map(len, METHODS))
    for name, method in METHODS.items():
        typer.echo(f"{name:<{width}}  {method.summary}")
