package cli

import (
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/quench-run/quench/internal/authority/all"
	"github.com/quench-run/quench/internal/job"
)

// completionCommand replaces cobra's own, which exits 0 for an unknown shell.
func (a *app) completionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "completion bash|zsh|fish",
		Short: "Print the script with which a shell completes commands, flags and job names",
		Example: `  source <(quench completion bash)     # in ~/.bashrc; it needs the bash-completion package
  source <(quench completion zsh)      # in ~/.zshrc, after compinit
  quench completion fish > ~/.config/fish/completions/quench.fish`,
		Args:      oneArgument("bash, zsh or fish"),
		ValidArgs: []string{"bash", "zsh", "fish"},
		RunE: func(cmd *cobra.Command, args []string) error {
			switch args[0] {
			case "bash":
				return cmd.Root().GenBashCompletionV2(a.out, true)
			case "zsh":
				return cmd.Root().GenZshCompletion(a.out)
			case "fish":
				return cmd.Root().GenFishCompletion(a.out, true)
			}
			return job.Usage(fmt.Errorf("no completion for %q; choose bash, zsh or fish", args[0]))
		},
	}
}

// completeJobs completes the names and ids of jobs. It asks no authority and
// no driver, since a shell is waiting.
func (a *app) completeJobs(ended bool) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, _ string) ([]string, cobra.ShellCompDirective) {
		a.flags = cmd.Flags()
		e, err := a.open()
		if err != nil {
			return nil, cobra.ShellCompDirectiveError
		}
		return e.Names(a.ctx, ended), cobra.ShellCompDirectiveNoFileComp
	}
}

// completeFlags offers each flag's usual values, and file names only where one is meant.
func completeFlags(root *cobra.Command) {
	values := map[string][]string{
		"only":    all.Kinds(),
		"signal":  {"TERM", "INT", "HUP", "USR1", "USR2", "KILL"},
		"via":     {"ssh", "srun"},
		"up-to":   {"stop", "reset", "reload", "reboot", "sysrq"},
		"match":   {"name", "env:RUN_ID", "arg:--run-id"},
		"restart": {"always"},
		"user":    {"all"},
	}
	files := []string{
		"hostfile", "db", "audit", "follow", "teardown", "before-stop", "status-command", "program", "log", "receipt",
	}
	for _, cmd := range root.Commands() {
		cmd.Flags().VisitAll(func(flag *pflag.Flag) {
			if !slices.Contains(files, flag.Name) {
				complete := cobra.FixedCompletions(values[flag.Name], cobra.ShellCompDirectiveNoFileComp)
				_ = cmd.RegisterFlagCompletionFunc(flag.Name, complete) // the flag exists
			}
		})
	}
}
