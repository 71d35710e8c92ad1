package oracle;

import java.util.*;
import org.apache.kafka.common.message.*;
import org.apache.kafka.common.message.ConsumerGroupHeartbeatRequestData.TopicPartitions;

/**
 * The heartbeats of `group.protocol=consumer`.
 *
 * <p>Who gets which partition, and after how many heartbeats, is up to the broker. So after each
 * change the members go on until every partition has an owner, and no partition may ever have two.
 */
final class ConsumerGroup extends Group {
  private static final int JOIN = 0, LEAVE = -1, LEAVE_FOR_NOW = -2;

  private static final class Member {
    String id, instance;
    int epoch;
    List<String> subscription;
    List<TopicPartitions> owned = List.of();
  }

  private final List<Member> members = new ArrayList<>();
  private String formerId = "stranger";
  private int joins;

  ConsumerGroup(Run run, Topics topics) {
    super(run, topics);
  }

  @Override
  Identity identity() {
    if (members.isEmpty() || run.oneIn(8)) return new Identity(formerId, null, 1);
    var member = run.pickFrom(members);
    return new Identity(member.id, null, member.epoch + (run.oneIn(6) ? 100 : 0));
  }

  @Override
  void act() throws Exception {
    int choice = members.isEmpty() ? run.below(3) : run.below(8);
    var member = members.isEmpty() ? null : run.pickFrom(members);
    switch (choice) {
      case 0, 1 -> {
        if (members.size() < 3) join(run.oneIn(3) ? "instance " + joins : null);
      }
      case 2 -> refused(member);
      case 3 ->
          call(
              member,
              request(member).setSubscribedTopicNames(member.subscription = subscription()));
      case 4 -> leave(member, LEAVE);
      case 5 -> {
        if (member.instance != null) leave(member, LEAVE_FOR_NOW);
        if (member.instance != null) join(member.instance);
      }
      default -> {
        var from = identity();
        run.call(
            new ConsumerGroupHeartbeatRequestData()
                .setGroupId(name)
                .setMemberId(from.id())
                .setMemberEpoch(from.generation()));
      }
    }
    settle();
  }

  private List<String> subscription() {
    return List.copyOf(new TreeSet<>(List.of(topics.name(), topics.name())));
  }

  private ConsumerGroupHeartbeatRequestData request(Member member) {
    return new ConsumerGroupHeartbeatRequestData()
        .setGroupId(name)
        .setMemberId(member.id)
        .setMemberEpoch(member.epoch)
        .setTopicPartitions(member.owned);
  }

  private ConsumerGroupHeartbeatRequestData joinRequest(String instance) {
    return new ConsumerGroupHeartbeatRequestData()
        .setGroupId(name)
        .setMemberId("joiner " + joins++)
        .setMemberEpoch(JOIN)
        .setInstanceId(instance)
        .setRebalanceTimeoutMs(TIMEOUT_MS)
        .setSubscribedTopicNames(subscription())
        .setTopicPartitions(List.of());
  }

  private void join(String instance) throws Exception {
    var request = joinRequest(instance);
    var member = new Member();
    member.id = request.memberId();
    member.instance = instance;
    member.subscription = request.subscribedTopicNames();
    if (call(member, request)) members.add(member);
  }

  private void refused(Member member) throws Exception {
    var request = joinRequest(null);
    switch (run.below(member == null || member.instance == null ? 6 : 9)) {
      case 0 -> request.setGroupId("");
      case 1 -> request.setRebalanceTimeoutMs(-1);
      case 2 -> request.setSubscribedTopicNames(null);
      case 3 -> request.setTopicPartitions(null);
      case 4 -> request.setServerAssignor("another");
      case 5 -> request.setMemberEpoch(-3);
      default -> request.setInstanceId(member.instance);
    }
    run.call(request);
  }

  private void leave(Member member, int epoch) throws Exception {
    call(
        member,
        request(member)
            .setMemberEpoch(epoch)
            .setInstanceId(member.instance)
            .setTopicPartitions(null));
    members.remove(member);
    formerId = member.id;
  }

  private boolean call(Member member, ConsumerGroupHeartbeatRequestData request) throws Exception {
    return heard(member, run.call(request));
  }

  private boolean heard(Member member, ConsumerGroupHeartbeatResponseData response) {
    if (response.errorCode() != 0) return false;
    member.epoch = response.memberEpoch();
    if (response.assignment() != null)
      member.owned =
          response.assignment().topicPartitions().stream()
              .map(
                  given ->
                      new TopicPartitions()
                          .setTopicId(given.topicId())
                          .setPartitions(given.partitions()))
              .toList();
    return true;
  }

  @Override
  void settle() throws Exception {
    if (members.isEmpty()) return;
    var wanted = new HashSet<String>();
    for (var member : members)
      for (var topic : member.subscription)
        for (int index = 0; index < topics.partitions(topic); index++)
          wanted.add(topics.id(topic) + "/" + index);
    Run.await(
        "each partition to have an owner",
        () -> {
          for (var member : members) {
            ConsumerGroupHeartbeatResponseData response = run.peek(request(member));
            if (!heard(member, response))
              throw new IllegalStateException(
                  "a member's heartbeat got error " + response.errorCode());
            owned();
          }
          var group =
              run.<ConsumerGroupDescribeResponseData>peek(
                  new ConsumerGroupDescribeRequestData().setGroupIds(List.of(name)));
          return owned().equals(wanted) && group.groups().get(0).groupState().equals("Stable");
        });
  }

  private Set<String> owned() {
    var owned = new HashSet<String>();
    for (var member : members)
      for (var topic : member.owned)
        for (int index : topic.partitions())
          if (!owned.add(topic.topicId() + "/" + index))
            throw new IllegalStateException("a partition has two owners");
    return owned;
  }

  @Override
  void leaveAll() throws Exception {
    while (!members.isEmpty()) leave(members.get(0), LEAVE);
  }
}
