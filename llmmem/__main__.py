from llmmem.cli.main import run

run()
