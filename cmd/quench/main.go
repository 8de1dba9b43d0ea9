// Command quench stops every process of a job, and no other.
package main

import (
	"os"

	"github.com/quench-run/quench/internal/cli"
)

func main() { os.Exit(cli.Main(os.Args[1:])) }
