import sys

from shardwise._cli.main import main

sys.exit(main())
