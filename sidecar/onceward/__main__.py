from onceward.cli.main import main

main(prog_name="onceward")
