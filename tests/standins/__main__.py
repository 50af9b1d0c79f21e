"""Serve one stand-in until it is killed: python -m tests.standins NAME LENGTH PORT"""

import sys
import threading

from tests.standins import MAKERS

name, length, port = sys.argv[1:]
server = MAKERS[name](int(length))
server.port, server.remembers = int(port), False
server.start()
threading.Event().wait()
