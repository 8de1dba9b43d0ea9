package job

import (
	"regexp"
	"strings"
)

// Advice names PIDs and GPUs, which mean something else on every node. What
// another node advises must therefore say where to run it.

// CommandOn returns a shell command, with any comment after it, as run on host.
func CommandOn(host, command string) string {
	command, comment, commented := strings.Cut(command, "   # ")
	command = sshTo(host, command) + ShellQuote(command)
	if commented {
		command += "   # " + comment
	}
	return command
}

// AdviceOn returns a sentence with each quench command in it as run on host.
func AdviceOn(host, text string) string {
	if !strings.Contains(text, "quench ") {
		return text
	}
	commands := regexp.MustCompile(`(ssh (-t )?\S+ '?)?(sudo )?quench (cancel|recover|why|show|sweep|gpu|doctor)\b`)
	return commands.ReplaceAllStringFunc(text, func(command string) string {
		if strings.HasPrefix(command, "ssh ") {
			return command
		}
		return sshTo(host, command) + command
	})
}

func sshTo(host, command string) string {
	if strings.Contains(command, "sudo ") || strings.Contains(command, "quench sweep") { // they may ask
		return "ssh -t " + host + " "
	}
	return "ssh " + host + " "
}

// LastResort starts the advice to take a GPU off the PCI bus, which few users should follow.
const LastResort = "removing the device"
