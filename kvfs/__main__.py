from kvfs.cli import main

main(prog_name="kvfs")
