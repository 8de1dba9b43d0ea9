package engines

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/quench-run/quench/internal/job"
)

const accountDir = "/var/run/secrets/kubernetes.io/serviceaccount"

// kubeEntry is a cluster, a user or a context of a kubeconfig.
type kubeEntry struct {
	Name                   string
	Cluster, User, Context kubeFields
}

// kubeFields are those that quench uses of any of them. Each of the three secrets is a file, or its content in base64.
type kubeFields struct {
	Cluster, User, Server, Token string

	TokenFile     string    `yaml:"tokenFile"`
	ServerName    string    `yaml:"tls-server-name"`
	Insecure      bool      `yaml:"insecure-skip-tls-verify"`
	Authority     string    `yaml:"certificate-authority"`
	AuthorityData string    `yaml:"certificate-authority-data"`
	Cert          string    `yaml:"client-certificate"`
	CertData      string    `yaml:"client-certificate-data"`
	Key           string    `yaml:"client-key"`
	KeyData       string    `yaml:"client-key-data"`
	Exec          yaml.Node `yaml:"exec"`
}

// kubernetes returns the API that KUBECONFIG names, or else that of the pod which
// quench is in, or else ~/.kube/config's.
func (e *Engines) kubernetes() (api, error) {
	paths := filepath.SplitList(os.Getenv("KUBECONFIG"))
	if host := os.Getenv("KUBERNETES_SERVICE_HOST"); len(paths) == 0 && host != "" {
		server := "https://" + net.JoinHostPort(host, cmp.Or(os.Getenv("KUBERNETES_SERVICE_PORT"), "443"))
		return e.connect(accountDir, kubeFields{Server: server, Authority: "ca.crt"}, kubeFields{TokenFile: "token"})
	}
	path := cmp.Or(append(paths, filepath.Join(os.Getenv("HOME"), ".kube/config"))...)
	data, err := e.readFile(path)
	if errors.Is(err, fs.ErrNotExist) && len(paths) == 0 {
		return api{}, fmt.Errorf("there is no kubeconfig, so %w", job.ErrNotMine)
	}
	var config struct {
		Current                   string `yaml:"current-context"`
		Clusters, Users, Contexts []kubeEntry
	}
	if err == nil {
		err = yaml.Unmarshal(data, &config)
	}
	if err != nil {
		return api{}, fmt.Errorf("%s: %w", path, err)
	}
	context := named(config.Contexts, config.Current).Context
	cluster, user := named(config.Clusters, context.Cluster).Cluster, named(config.Users, context.User).User
	switch {
	case cluster.Server == "":
		return api{}, fmt.Errorf("%s: its current context names no server", path)
	case user.Exec.Kind == yaml.MappingNode:
		return api{}, fmt.Errorf("%s: its user logs in through a plugin; give one with a token or a certificate", path)
	}
	return e.connect(filepath.Dir(path), cluster, user)
}

func named(entries []kubeEntry, name string) kubeEntry {
	if i := slices.IndexFunc(entries, func(entry kubeEntry) bool { return entry.Name == name }); i >= 0 {
		return entries[i]
	}
	return kubeEntry{}
}

// connect reads the secrets, whose paths are relative to dir. It opens no connection.
func (e *Engines) connect(dir string, cluster, user kubeFields) (api, error) {
	var failure error
	secret := func(path, encoded string) []byte {
		data, err := base64.StdEncoding.DecodeString(encoded)
		if path != "" && !filepath.IsAbs(path) {
			path = filepath.Join(dir, path)
		}
		if encoded == "" && path != "" {
			data, err = e.readFile(path)
		}
		failure = errors.Join(failure, err)
		return data
	}
	config := &tls.Config{ServerName: cluster.ServerName, InsecureSkipVerify: cluster.Insecure}
	if authority := secret(cluster.Authority, cluster.AuthorityData); len(authority) > 0 {
		config.RootCAs = x509.NewCertPool()
		config.RootCAs.AppendCertsFromPEM(authority)
	}
	if cert := secret(user.Cert, user.CertData); len(cert) > 0 {
		pair, err := tls.X509KeyPair(cert, secret(user.Key, user.KeyData))
		failure = errors.Join(failure, err)
		config.Certificates = []tls.Certificate{pair}
	}
	token := cmp.Or(user.Token, strings.TrimSpace(string(secret(user.TokenFile, ""))))
	return api{
		name: "Kubernetes", base: strings.TrimSuffix(cluster.Server, "/"), token: token,
		transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true},
	}, failure
}
