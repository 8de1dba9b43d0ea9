package rows

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"database/sql"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/go-sql-driver/mysql"

	"github.com/quench-run/quench/internal/textfile"
)

func connectMySQL(address string, timeout time.Duration) (*connection, error) {
	u, err := url.Parse(address)
	if err != nil {
		return nil, errBadURL
	}
	// Every client spells its options in another way: ssl-mode, ssl_mode, sslMode.
	options := map[string]string{}
	for key, values := range u.Query() {
		options[squash(key)] = values[0]
	}
	for _, key := range []string{"readdefaultfile", "optionfiles", "defaultsfile", "server", "protocol", "dnssrv"} {
		if options[key] != "" && options[key] != "tcp" {
			return nil, fmt.Errorf("--db: quench cannot follow the parameter %s; put the server in the URL itself", key)
		}
	}
	config := mysql.NewConfig()
	password, _ := u.User.Password()
	config.User = cmp.Or(u.User.Username(), options["user"])
	config.Passwd = cmp.Or(password, options["password"], os.Getenv("MYSQL_PWD"))
	config.Net = "tcp"
	config.Addr = net.JoinHostPort(
		cmp.Or(options["host"], u.Hostname(), "localhost"), cmp.Or(options["port"], u.Port(), "3306"))
	socket := cmp.Or(options["unixsocket"], options["unixsock"], options["socket"], options["socketpath"])
	if strings.HasPrefix(options["host"], "/") {
		socket = options["host"]
	}
	if socket != "" {
		config.Net = "unix"
		config.Addr = socket
	}
	config.DBName = cmp.Or(options["database"], options["db"], strings.TrimPrefix(u.Path, "/"))
	config.Timeout = timeout
	config.Logger = &mysql.NopLogger{}
	// The server would go on waiting for a lock after the client has given up.
	seconds := strconv.Itoa(int(timeout.Seconds()) + 1)
	config.Params = map[string]string{"lock_wait_timeout": seconds, "innodb_lock_wait_timeout": seconds}
	// Where that is off, a kept connection would go on seeing the rows as they were at its first query.
	config.Params["autocommit"] = "1"
	if err := secureMySQL(config, options); err != nil {
		return nil, fmt.Errorf("--db: %w", err)
	}
	connector, err := mysql.NewConnector(config)
	if err != nil {
		return nil, fmt.Errorf("--db: %w", err)
	}
	db := sql.OpenDB(connector)
	where := "mysql://" + config.Addr + "/" + config.DBName
	return &connection{dialect: mariadb, reader: db, writer: db, password: config.Passwd, where: where}, nil
}

// secureMySQL sets up TLS, and never gives less protection than the options ask for.
func secureMySQL(config *mysql.Config, options map[string]string) error {
	const maxCertificates = 4 << 20
	mode := squash(cmp.Or(options["sslmode"], options["requiressl"], options["usessl"], options["ssl"]))
	verifies := squash(options["sslverifycert"]) == "true" || squash(options["sslverifyidentity"]) == "true"
	onlyChain := mode == "verifyca" && squash(options["sslverifyidentity"]) != "true"
	if options["sslca"] != "" && mode != "disabled" || verifies {
		mode = "verifyfull"
	}
	switch mode {
	case "", "prefer", "preferred", "allow":
		config.TLSConfig = cmp.Or(options["tls"], "preferred")
	case "disable", "disabled", "false", "0":
		config.TLSConfig = "false"
	case "require", "required", "true", "1":
		config.TLSConfig = "skip-verify"
	case "verifyca", "verifyidentity", "verifyfull":
		config.TLSConfig = "true"
	default:
		return fmt.Errorf("the TLS mode %.20q is none of disabled, preferred, required and verify_identity", mode)
	}
	if config.TLSConfig != "true" {
		return nil
	}
	config.TLS = &tls.Config{MinVersion: tls.VersionTLS12}
	if onlyChain {
		trustAnyName(config.TLS)
	}
	if options["sslca"] == "" {
		return nil
	}
	pem, err := textfile.Read(options["sslca"], maxCertificates)
	config.TLS.RootCAs = x509.NewCertPool()
	if err == nil && !config.TLS.RootCAs.AppendCertsFromPEM(pem) {
		err = errors.New("it holds no certificate")
	}
	if err != nil {
		return fmt.Errorf("ssl_ca %s: %w", options["sslca"], err)
	}
	return nil
}

// trustAnyName verifies who has signed the server's certificate, and not whom it
// names. Those that MySQL makes name no host.
func trustAnyName(config *tls.Config) {
	config.InsecureSkipVerify = true
	config.VerifyConnection = func(state tls.ConnectionState) error {
		options := x509.VerifyOptions{Roots: config.RootCAs, Intermediates: x509.NewCertPool()}
		for _, certificate := range state.PeerCertificates[1:] {
			options.Intermediates.AddCert(certificate)
		}
		_, err := state.PeerCertificates[0].Verify(options)
		return err
	}
}
