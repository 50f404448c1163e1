import sys

from shardwise._command.main import main

sys.exit(main())
