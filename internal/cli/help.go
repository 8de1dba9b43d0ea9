package cli

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/quench-run/quench/internal/job"
)

// command is one of quench's, under what its user wants.
type command struct {
	wish, name string
	build      func() *cobra.Command
}

func (a *app) commands() []command {
	const (
		stop, start = "Stop something", "Run a job that leaves nothing behind"
		look, stuck = "See what is running", "When something will not die"
		fleet, rest = "Keep machines clean, by a runs table or a scheduler", "Set up"
	)
	return []command{
		{stop, "free", a.freeCommand}, {stop, "cancel", a.cancelCommand}, {stop, "kill", a.killCommand},
		{start, "run", a.runCommand}, {start, "logs", a.logsCommand}, {start, "wait", a.waitCommand},
		{look, "gpu", a.gpuCommand}, {look, "ls", a.lsCommand}, {look, "show", a.showCommand},
		{look, "top", a.topCommand},
		{stuck, "why", a.whyCommand}, {stuck, "doctor", a.doctorCommand}, {stuck, "recover", a.recoverCommand},
		{fleet, "sweep", a.sweepCommand}, {fleet, "watch", a.watchCommand}, {fleet, "fleet", a.fleetCommand},
		{fleet, "claim", a.claimCommand},
		{rest, "completion", a.completionCommand},
	}
}

// meant says which command does what another tool's word asks for, or returns "".
func meant(word string) string {
	switch word {
	case "ps", "list", "status", "jobs":
		return "`quench ls` lists the jobs, and `quench gpu` what is on each GPU"
	case "stop", "rm", "abort", "terminate":
		return "`quench cancel NAME` stops a job"
	case "clean", "cleanup", "clear", "prune":
		return "`quench free` stops what you have left on the GPUs, and `quench sweep` all that ended jobs have left"
	case "killall", "pkill":
		return "`quench kill STRING` stops your processes by their command line"
	case "tail", "output", "attach":
		return "`quench logs -f NAME` follows a run's output"
	}
	return ""
}

// subject is some flags that belong together, in the order in which they are shown.
type subject struct{ title, flags string }

const (
	tablesTitle  = "Runs table and schedulers"
	generalTitle = "Other"
)

func subjects() []subject {
	return []subject{
		{"The run", "name detach log receipt gpus wait-gpu replace interactive die-with-parent transparent"},
		{"Which jobs", "pid gpu all env gid account user older-than idle stop-idle only declare-ended max-stops"},
		{"How far to go", "up-to sacrifice sysrq-after"},
		{"Before acting", "dry-run yes"},
		{"When to stop it", "time-limit stall start-within progress follow fail-on done-on restart backoff"},
		{"How to stop", "grace now signal timeout include-shared settle reap-finished check-gpus no-containers"},
		{"Commands around a stop", "before-stop before-stop-timeout teardown teardown-timeout on-stopped"},
		{"Watching", "interval scheduler-interval notify announce on-lost lost-after on-alert metrics audit"},
		{tablesTitle, "db table preset match program id-column status-column ended finished query " +
			"status-command db-timeout wait ray"},
		{"Other nodes", "all-nodes hostfile local via fanout connect-timeout"},
		{"For root", "as track-gid"},
		{generalTitle, "json verbose config driver-timeout help version"},
	}
}

// subjectOf returns the title under which a command shows a flag. Those that only it has come first.
func subjectOf(cmd *cobra.Command, flag string) string {
	has := func(s subject) bool { return slices.Contains(strings.Fields(s.flags), flag) }
	ownMeaning := cmd.Name() == "wait" && flag == "timeout" || cmd.Name() == "logs" && flag == "follow"
	if i := slices.IndexFunc(subjects(), has); i >= 0 && !ownMeaning {
		return subjects()[i].title
	}
	return ""
}

func (a *app) help(cmd *cobra.Command, _ []string) {
	w := cmd.OutOrStdout()
	fmt.Fprintf(w, "Example:\n%s\n\n%s.\n", cmd.Example, cmd.Short)
	if cmd.Long != "" {
		fmt.Fprintf(w, "\n%s\n", cmd.Long)
	}
	if cmd.HasParent() {
		fmt.Fprintf(w, "\nUsage:\n  %s\n", cmd.UseLine())
	} else {
		fmt.Fprint(w, "\nUsage:\n  quench COMMAND\n")
		a.listCommands(w, cmd)
	}
	aboutTables := slices.Contains([]string{"cancel", "sweep", "watch", "fleet", "claim"}, cmd.Name())
	for _, s := range append([]subject{{}}, subjects()...) {
		flags := flagsOn(cmd, s)
		switch {
		case !flags.HasFlags():
		case s.title == tablesTitle && !aboutTables && !a.verbose:
			fmt.Fprintf(w, "\nFor the flags that name a runs table, see: %s --help -v\n", cmd.CommandPath())
		default:
			fmt.Fprintf(w, "\n%s:\n%s", cmp.Or(s.title, "Flags"), flags.FlagUsagesWrapped(terminalWidth(os.Stdout)))
		}
	}
}

func (a *app) listCommands(w io.Writer, root *cobra.Command) {
	wish := ""
	for _, c := range a.commands() {
		if c.wish != wish {
			wish = c.wish
			fmt.Fprintf(w, "\n%s:\n", wish)
		}
		cmd, _, _ := root.Find([]string{c.name}) // Without a command in its arguments, the root has them all.
		fmt.Fprintf(w, "  %-11s %s\n", c.name, cmd.Short)
	}
}

// flagsOn returns a command's flags on one subject.
func flagsOn(cmd *cobra.Command, s subject) *pflag.FlagSet {
	var flags []*pflag.Flag
	cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		if subjectOf(cmd, flag.Name) == s.title {
			flags = append(flags, flag)
		}
	})
	order := strings.Fields(s.flags)
	slices.SortStableFunc(flags, func(a, b *pflag.Flag) int {
		return slices.Index(order, a.Name) - slices.Index(order, b.Name)
	})
	set := pflag.NewFlagSet(s.title, pflag.ContinueOnError)
	set.SortFlags = false
	for _, flag := range flags {
		set.AddFlag(flag)
	}
	return set
}

// helpCommand replaces cobra's own, which exits 0 for an unknown command.
func (a *app) helpCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "help [COMMAND]",
		Short:   "Explain a command",
		Example: "  quench help cancel",
		ValidArgsFunction: func(*cobra.Command, []string, string) (names []string, _ cobra.ShellCompDirective) {
			for _, c := range a.commands() {
				names = append(names, c.name)
			}
			return names, cobra.ShellCompDirectiveNoFileComp
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			topic, _, err := cmd.Root().Find(args)
			if err != nil {
				return job.Usage(fmt.Errorf("%w\n`quench help` lists the commands", err))
			}
			topic.InitDefaultHelpFlag()
			topic.InitDefaultVersionFlag()
			return topic.Help()
		},
	}
}
