from puna.cli import main

main(prog_name="puna")
