package oracle;

import static org.apache.kafka.common.protocol.ApiKeys.*;

import java.util.*;
import org.apache.kafka.clients.consumer.ConsumerPartitionAssignor.Subscription;
import org.apache.kafka.clients.consumer.internals.ConsumerProtocol;
import org.apache.kafka.common.message.*;
import org.apache.kafka.common.message.JoinGroupRequestData.JoinGroupRequestProtocol;
import org.apache.kafka.common.message.LeaveGroupRequestData.MemberIdentity;
import org.apache.kafka.common.message.SyncGroupRequestData.SyncGroupRequestAssignment;
import org.apache.kafka.common.protocol.Errors;
import org.apache.kafka.common.utils.Utils;

/**
 * Join, sync, heartbeat and leave. It has two members, since among more Kafka picks a new leader by
 * chance.
 */
final class ClassicGroup extends Group {
  private final class Member {
    final String instance;
    String id = "", formerId = "stranger";
    int generation = -1;
    byte[] metadata = metadata();

    Member(String instance) {
      this.instance = run.oneIn(3) ? instance : null;
    }

    boolean isIn() {
      return !id.isEmpty();
    }

    void forgetId() {
      if (isIn()) formerId = id;
      id = "";
    }

    Identity identity() {
      return new Identity(id, instance, generation);
    }
  }

  private final String type;
  private final List<Member> members;
  private String protocol = "range";

  ClassicGroup(Run run, Topics topics) {
    super(run, topics);
    type = run.pick("consumer", "consumer", "connect");
    members = List.of(new Member("first"), new Member("second"));
  }

  private byte[] metadata() {
    if (!type.equals("consumer")) return run.bytes(4);
    return Utils.toArray(
        ConsumerProtocol.serializeSubscription(new Subscription(List.of(topics.name()))));
  }

  private Member other(Member member) {
    return members.get(1 - members.indexOf(member));
  }

  @Override
  Identity identity() {
    var member = run.pickFrom(members);
    if (!member.isIn()) member = other(member);
    return member.isIn() && !run.oneIn(4) ? member.identity() : stale(member);
  }

  private Identity stale(Member member) {
    if (!member.isIn() || run.oneIn(2))
      return new Identity(member.formerId, member.instance, member.generation);
    return new Identity(member.id, member.instance, member.generation + run.pick(-1, 9));
  }

  @Override
  void act() throws Exception {
    var member = run.pickFrom(members);
    switch (member.isIn() ? run.below(10) : run.below(4)) {
      case 0, 1, 2 -> {
        join(member);
        if (member.isIn() && !run.oneIn(3)) sync(member);
      }
      case 3 -> refused(member);
      case 4 -> sync(member);
      case 5 -> leave(member);
      default -> heartbeat();
    }
  }

  private String state() throws Exception {
    return run.<DescribeGroupsResponseData>peek(
            new DescribeGroupsRequestData().setGroups(List.of(name)))
        .groups()
        .get(0)
        .groupState();
  }

  private JoinGroupRequestData joinRequest(Member member) {
    var request =
        new JoinGroupRequestData()
            .setGroupId(name)
            .setMemberId(member.id)
            .setGroupInstanceId(member.instance)
            .setSessionTimeoutMs(TIMEOUT_MS)
            .setRebalanceTimeoutMs(TIMEOUT_MS)
            .setProtocolType(type);
    // The first member prefers a protocol that the second lacks.
    for (var offered : member == members.get(0) ? List.of("sticky", "range") : List.of("range"))
      request
          .protocols()
          .add(new JoinGroupRequestProtocol().setName(offered).setMetadata(member.metadata));
    return request;
  }

  private short joinVersion(Member member) {
    return run.version(JOIN_GROUP, member.instance == null ? 0 : 5);
  }

  private void join(Member member) throws Exception {
    var other = other(member);
    // Nothing would show that this join has arrived, so the rebalance under way ends first.
    if (other.isIn() && state().equals("PreparingRebalance")) rejoin(other);
    if (member.instance != null && run.oneIn(2)) member.forgetId();
    // A static member that restarts with other topics causes a rebalance in tidelog alone.
    boolean restarts = member.instance != null && !member.isIn() && type.equals("consumer");
    if (!restarts && run.oneIn(4)) member.metadata = metadata();
    short version = joinVersion(member);
    if (!member.isIn() && member.instance == null && version >= 4)
      joined(member, run.call(joinRequest(member), version));
    var request = joinRequest(member);
    try (var own = new Connection(run.port)) {
      own.send(request, version);
      if (other.isIn()) {
        Run.await(
            "an answer or a rebalance",
            () -> own.hasAnswer() || state().equals("PreparingRebalance"));
        if (!own.hasAnswer()) duringRebalance(other);
      }
      joined(member, run.collect(own, request, version));
    }
  }

  /** What a member does while the other waits for it. */
  private void duringRebalance(Member member) throws Exception {
    if (run.oneIn(2)) heartbeat(member.identity());
    if (run.oneIn(3)) commit();
    if (run.oneIn(6)) leave(member);
    else rejoin(member);
  }

  private void rejoin(Member member) throws Exception {
    joined(member, run.call(joinRequest(member), joinVersion(member)));
  }

  private void joined(Member member, JoinGroupResponseData response) {
    if (response.errorCode() != 0 && response.errorCode() != Errors.MEMBER_ID_REQUIRED.code())
      return;
    run.alias(response.memberId());
    member.id = response.memberId();
    member.generation = response.generationId();
    if (response.errorCode() == 0) protocol = response.protocolName();
  }

  /** A join or a sync that must be refused, and so is answered at once. */
  private void refused(Member member) throws Exception {
    var request = joinRequest(member);
    switch (run.below(other(member).isIn() ? 7 : 5)) {
      case 0 -> request.setMemberId(member.formerId);
      case 1 -> request.setSessionTimeoutMs(run.pick(1, Integer.MAX_VALUE));
      case 2 -> request.setGroupId("");
      case 3 -> request.protocols().clear();
      case 4 -> {
        short version = run.version(SYNC_GROUP);
        boolean wrongProtocol = version >= 5 && member.isIn();
        run.call(
            wrongProtocol
                ? syncRequest(member.identity(), version).setProtocolName(run.pick("another", null))
                : syncRequest(stale(member), version),
            version);
        return;
      }
      case 5 -> request.setProtocolType("another");
      default -> {
        request.protocols().clear();
        request
            .protocols()
            .add(new JoinGroupRequestProtocol().setName("another").setMetadata(member.metadata));
      }
    }
    run.call(request, joinVersion(member));
  }

  private SyncGroupRequestData syncRequest(Identity from, short version) {
    var request =
        new SyncGroupRequestData()
            .setGroupId(name)
            .setMemberId(from.id())
            .setProtocolType(type)
            .setProtocolName(protocol)
            .setGenerationId(from.generation())
            .setGroupInstanceId(version < 3 ? null : from.instance());
    for (var member : members)
      if (member.isIn() && !run.oneIn(8))
        request
            .assignments()
            .add(
                new SyncGroupRequestAssignment()
                    .setMemberId(member.id)
                    .setAssignment(run.bytes(3)));
    return request;
  }

  /** A follower's sync waits for the leader's, so both members send theirs. */
  private void sync(Member member) throws Exception {
    short version = run.version(SYNC_GROUP);
    var request = syncRequest(member.identity(), version);
    try (var own = new Connection(run.port)) {
      own.send(request, version);
      if (other(member).isIn()) run.call(syncRequest(other(member).identity(), version), version);
      run.collect(own, request, version);
    }
  }

  private void heartbeat() throws Exception {
    heartbeat(identity());
  }

  private void heartbeat(Identity from) throws Exception {
    short version = run.version(HEARTBEAT);
    run.call(
        new HeartbeatRequestData()
            .setGroupId(name)
            .setMemberId(from.id())
            .setGenerationId(from.generation())
            .setGroupInstanceId(version < 3 ? null : from.instance()),
        version);
  }

  private void leave(Member member) throws Exception {
    if (run.oneIn(4)) leave(member.formerId, member.instance);
    leave(member.id, member.instance);
    member.forgetId();
  }

  private void leave(String id, String instance) throws Exception {
    short version = run.version(LEAVE_GROUP);
    var request = new LeaveGroupRequestData().setGroupId(name);
    if (version < 3) request.setMemberId(id);
    else request.members().add(new MemberIdentity().setMemberId(id).setGroupInstanceId(instance));
    run.call(request, version);
  }

  @Override
  void leaveAll() throws Exception {
    for (var member : members) if (member.isIn()) leave(member);
  }
}
