#!/bin/sh
# A job that leaks the way real ones do. Its launcher exits at once, and leaves
# three workers that a process group, a session or a variable would not find.
# Left to themselves they go after a minute.

setsid sleep 60 &
echo "worker $! has a session of its own"

(env -i sleep 60 & echo "worker $! has no parent and no environment")

(trap '' TERM; exec sleep 60) &
echo "worker $! ignores TERM"

sleep 0.2
echo "the launcher exits"
