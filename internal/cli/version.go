package cli

import "runtime/debug"

// version is what the Go toolchain recorded of the source: a tag or a
// pseudo-version, and the commit.
func version() string {
	info, ok := debug.ReadBuildInfo()
	if !ok {
		return "unknown"
	}
	for _, setting := range info.Settings {
		if setting.Key == "vcs.revision" {
			return info.Main.Version + " (commit " + setting.Value + ")"
		}
	}
	return info.Main.Version
}
