package rows

import (
	"fmt"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// idColumns are the columns that make up an id.
func idColumns(spec job.Table) (columns []string) {
	for column := range strings.SplitSeq(spec.IDColumn, ",") {
		columns = append(columns, strings.TrimSpace(column))
	}
	return columns
}

// uuidForms returns a UUID with and without its dashes, in lower case, or nil for any other id.
func uuidForms(id string) []string {
	bare := strings.ToLower(strings.ReplaceAll(id, "-", ""))
	if len(bare) != 32 || strings.Trim(bare, "0123456789abcdef") != "" {
		return nil
	}
	forms := []string{bare[:8] + "-" + bare[8:12] + "-" + bare[12:16] + "-" + bare[16:20] + "-" + bare[20:], bare}
	if !slices.Contains(forms, strings.ToLower(id)) {
		return nil
	}
	return forms
}

// spellings returns the ways in which an id may be written.
func spellings(id string) []string {
	all := []string{id}
	for _, form := range uuidForms(id) {
		all = job.Union(all, []string{form, strings.ToUpper(form)})
	}
	return all
}

// lookup is the query from ids to statuses, and what ids it can take.
type lookup struct {
	text string
	// each means that it takes one id at a time.
	each bool
	// idTypes has the type of each column of the id.
	idTypes []string
}

// stored returns the ways in which the database might return an id. It leaves out those
// that the columns cannot hold, which keeps most malformed ids out of the server's error log.
func (l *lookup) stored(id string) []string {
	parts := strings.SplitN(id, idSeparator, len(l.idTypes))
	if len(parts) != len(l.idTypes) {
		return nil
	}
	for i, kind := range l.idTypes {
		_, isInteger := integer(parts[i])
		isInteger = isInteger || kind == "UNSIGNED BIGINT" && isUnsigned(parts[i])
		switch forms := uuidForms(parts[i]); {
		case (strings.HasPrefix(kind, "INT") || strings.HasSuffix(kind, "INT")) && !isInteger,
			kind == "UUID" && forms == nil:
			return nil
		case kind == "UUID":
			parts[i] = forms[0]
		case len(parts) == 1:
			return spellings(id)
		}
	}
	return []string{strings.Join(parts, idSeparator)}
}

// values binds some stored ids: whole as :ids and :id, and by column as :ids0 and so on.
func (l *lookup) values(ids []string) map[string][]string {
	named := map[string][]string{"ids": ids, "id": ids}
	for _, id := range ids {
		for i, part := range strings.SplitN(id, idSeparator, len(l.idTypes)) {
			name := fmt.Sprint("ids", i)
			named[name] = append(named[name], part)
		}
	}
	return named
}

// whereIDs is the condition that those values fill in.
func (d *database) whereIDs() string {
	var conditions []string
	for i, column := range idColumns(d.spec) {
		conditions = append(conditions, fmt.Sprintf("%s IN (:ids%d)", d.dialect.quote(column), i))
	}
	return strings.Join(conditions, " AND ")
}
