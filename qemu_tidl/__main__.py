from qemu_tidl.cli import main

main()
