package main

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/IBM/sarama"
)

type saramaClient struct{}

func (saramaClient) produce(brokers []string, topic, codec string, records []record) {
	config := sarama.NewConfig()
	config.Producer.Return.Successes = true
	check(config.Producer.Compression.UnmarshalText([]byte(codec)))
	producer := must(sarama.NewSyncProducer(brokers, config))
	var batch []*sarama.ProducerMessage
	for _, r := range records {
		key, value := sarama.StringEncoder(r.key), sarama.StringEncoder(r.value)
		batch = append(batch, &sarama.ProducerMessage{Topic: topic, Key: key, Value: value})
	}
	check(producer.SendMessages(batch))
	check(producer.Close())
}

func (saramaClient) consume(brokers []string, topic, group string, count int) {
	config := sarama.NewConfig()
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	consumer := must(sarama.NewConsumerGroup(brokers, group, config))
	running, stop := context.WithCancel(context.Background())
	handler := &printer{count: int64(count), stop: stop}
	for running.Err() == nil {
		check(consumer.Consume(running, []string{topic}, handler))
	}
	check(consumer.Close())
}

type printer struct {
	count   int64
	printed atomic.Int64
	stop    func()
}

func (*printer) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (*printer) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (p *printer) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for message := range claim.Messages() {
		fmt.Printf("%s\t%s\n", message.Key, message.Value)
		session.MarkMessage(message, "")
		if p.printed.Add(1) == p.count {
			p.stop()
		}
	}
	return nil
}
