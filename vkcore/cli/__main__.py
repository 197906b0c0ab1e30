from vkcore.cli import main

main()
