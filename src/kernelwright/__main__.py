from kernelwright.cli.main import main

main()
