package attribute

import (
	"strings"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestFollowed(t *testing.T) {
	run := &job.Run{Relay: job.Relay{Path: "/relay"}}
	const relayed = "DOCKER_HOST=unix:///relay "
	for command, want := range map[string]bool{
		relayed + "docker run -c 512 box":         true,
		relayed + "docker compose up":             true,
		relayed + "docker -H unix:///own run box": false,
		relayed + "docker --context=far run box":  false,
		relayed + "kubectl run box":               false,
		"HOME=/ docker run box":                   false,
		"HOME=/ podman run --rm box":              true,
		"HOME=/ podman --remote run box":          false,
		"CONTAINER_HOST=unix:///p podman run box": false,
	} {
		words := strings.Fields(command)
		client := &job.Process{State: 'S', Env: job.Environ(words[0]), Comm: words[1], Args: words[1:]}
		if got := Followed(client, run); got != want || Followed(client, nil) {
			t.Errorf("%s: got %v", command, got)
		}
	}
}

func TestEachClientNeedsAContainerThatWasStopped(t *testing.T) {
	for commands, want := range map[string]bool{
		"sh job.sh; docker run -e RUN_ID image train -d cifar": true,
		"docker start -a c":                       true,
		"docker run side; docker run -e ID image": false,
		"docker compose up":                       false,
		"docker exec c train":                     false,
		"kubectl run pod":                         false,
	} {
		var processes []*job.Process
		for command := range strings.SplitSeq(commands, ";") {
			args := strings.Fields(command)
			processes = append(processes, &job.Process{Comm: args[0], Args: args})
		}
		if got := ClientsAccountedFor(processes, nil, 1); got != want {
			t.Errorf("%s: got %v", commands, got)
		}
		if ClientsAccountedFor(nil, processes, 1) {
			t.Errorf("%s: a client that had to be killed is accounted for", commands)
		}
	}
}
