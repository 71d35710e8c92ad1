package main

import (
	"context"
	"fmt"

	"github.com/twmb/franz-go/pkg/kgo"
)

type franz struct{}

func (franz) produce(brokers []string, topic, codec string, records []record) {
	compression := map[string]kgo.CompressionCodec{
		"none":   kgo.NoCompression(),
		"gzip":   kgo.GzipCompression(),
		"snappy": kgo.SnappyCompression(),
		"lz4":    kgo.Lz4Compression(),
		"zstd":   kgo.ZstdCompression(),
	}[codec]
	client := must(kgo.NewClient(kgo.SeedBrokers(brokers...), kgo.ProducerBatchCompression(compression)))
	defer client.Close()
	var batch []*kgo.Record
	for _, r := range records {
		batch = append(batch, &kgo.Record{Topic: topic, Key: []byte(r.key), Value: []byte(r.value)})
	}
	check(client.ProduceSync(context.Background(), batch...).FirstErr())
}

func (franz) consume(brokers []string, topic, group string, count int) {
	client := must(kgo.NewClient(kgo.SeedBrokers(brokers...), kgo.ConsumerGroup(group), kgo.ConsumeTopics(topic)))
	defer client.Close()
	for count > 0 {
		fetches := client.PollFetches(context.Background())
		check(fetches.Err())
		for _, r := range fetches.Records() {
			fmt.Printf("%s\t%s\n", r.Key, r.Value)
			count--
		}
	}
	check(client.CommitUncommittedOffsets(context.Background()))
}
