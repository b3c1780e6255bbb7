from opwright.cli import main

main()
