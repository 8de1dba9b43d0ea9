package watchdog

import (
	"os"
	"time"
)

func widen(*os.File) {}

func birth(*os.File) time.Time { return time.Time{} }

// notifier hears nothing, which leaves polling.
type notifier struct{ changed chan []string }

func newNotifier() *notifier { return &notifier{} }

func (*notifier) add(string) {}

func (*notifier) close() {}
