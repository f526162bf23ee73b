from gradwright.cli import main

main(prog_name="gradwright")
