// franz-go or sarama, as the first argument says, called as programs.py describes.
package main

import (
	"bufio"
	"log"
	"os"
	"strconv"
	"strings"
)

type record struct{ key, value string }

type client interface {
	produce(brokers []string, topic, codec string, records []record)
	consume(brokers []string, topic, group string, count int)
}

func main() {
	chosen := map[string]client{"franz-go": franz{}, "sarama": saramaClient{}}[os.Args[1]]
	brokers, topic := strings.Split(os.Args[3], ","), os.Args[4]
	if os.Args[2] == "consume" {
		chosen.consume(brokers, topic, os.Args[5], must(strconv.Atoi(os.Args[6])))
		return
	}
	var records []record
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		key, value, _ := strings.Cut(lines.Text(), "\t")
		records = append(records, record{key, value})
	}
	chosen.produce(brokers, topic, os.Args[5], records)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
