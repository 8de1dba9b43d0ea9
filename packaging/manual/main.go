// Command manual writes quench's man pages and shell completions into a folder.
package main

import (
	"errors"
	"log"
	"os"
	"path/filepath"

	"github.com/spf13/cobra/doc"

	"github.com/quench-run/quench/internal/cli"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: manual FOLDER")
	}
	root := cli.Commands()
	root.DisableAutoGenTag = true
	man, completions := filepath.Join(os.Args[1], "man"), filepath.Join(os.Args[1], "completions")
	if err := errors.Join(
		os.MkdirAll(man, 0o755), os.MkdirAll(completions, 0o755),
		doc.GenManTree(root, &doc.GenManHeader{Section: "1", Source: "quench"}, man),
		root.GenBashCompletionFileV2(filepath.Join(completions, "quench.bash"), true),
		root.GenZshCompletionFile(filepath.Join(completions, "_quench")),
		root.GenFishCompletionFile(filepath.Join(completions, "quench.fish"), true),
	); err != nil {
		log.Fatal(err)
	}
}
