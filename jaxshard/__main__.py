from jaxshard.cli import main

main()
