#include "comm/transport/tls/session.hpp"

#include <algorithm>
#include <cerrno>
#include <new>
#include <system_error>
#include <utility>

#include "comm/transport/tls/identity.hpp"

namespace shoal::comm {
namespace {

constexpr std::string_view kKeyIdentity = "shoal";

/// The faster of the two that this machine's policy allows, or null. A shared key is tied to one suite's hash, so all
/// ranks must come to the same.
const openssl::Suite* choose_suite(openssl::Context* context) {
  const openssl::Api& ssl = openssl::api();
  const openssl::Owned<openssl::Session> session(ssl.new_session(context));
  const openssl::Owned<openssl::Suites> allowed(session ? ssl.allowed_suites(session.get()) : nullptr);
  for (const std::string_view wanted : {"TLS_AES_128_GCM_SHA256", "TLS_AES_256_GCM_SHA384"}) {
    for (int index = 0; allowed && index < ssl.count_suites(allowed.get()); ++index) {
      if (const openssl::Suite* suite = ssl.suite_at(allowed.get(), index); ssl.name_of(suite) == wanted) return suite;
    }
  }
  return nullptr;
}

}  // namespace

struct TlsSession::Setup {
  Setup();
  static int pull(openssl::Bio* bio, char* data, int bytes);
  static int push(openssl::Bio* bio, const char* data, int bytes);
  static int note_certificate(openssl::Chain* chain, void* /*unused*/);

  openssl::Context* context;
  openssl::BioMethod* bio_method;
  const openssl::Suite* suite = nullptr;
};

TlsSession::Setup::Setup() {
  using namespace openssl;
  const Api& ssl = api();
  context = ssl.new_context(ssl.tls_method());
  bio_method = ssl.new_bio_method(kBioSourceAndSink, "shoal");
  if (context && bio_method && ssl.control(context, kSetMinimumVersion, kTls13, nullptr) == 1)
    suite = choose_suite(context);
  if (!suite || ssl.set_ciphers(context, ssl.name_of(suite)) != 1)
    throw Unusable("its policy (OPENSSL_CONF) does not allow TLS 1.3 with AES-GCM");
  // No session is resumed, and a ticket would lie unread in a connection that only writes.
  ssl.set_tickets(context, 0);
  // Without an exchange, whoever got the key later could decrypt a recording.
  ssl.clear_options(context, kKeyExchangeOptional);
  ssl.on_chain(context, note_certificate, nullptr);
  ssl.on_bio_read(bio_method, pull);
  ssl.on_bio_write(bio_method, push);
  ssl.on_bio_control(bio_method, [](Bio*, int command, long, void*) { return command == kBioFlush ? 1L : 0L; });
}

int TlsSession::Setup::pull(openssl::Bio* bio, char* data, int bytes) {
  TlsSession& self = *static_cast<TlsSession*>(openssl::api().bio_data(bio));
  const std::size_t taken = self.incoming_.view().copy(data, bytes);
  self.incoming_.drop(taken);
  self.starved_ = taken == 0;
  (self.starved_ ? self.ssl_.set_bio_flags : self.ssl_.clear_bio_flags)(bio, openssl::kBioRetryRead);
  return self.starved_ ? -1 : static_cast<int>(taken);
}

int TlsSession::Setup::push(openssl::Bio* bio, const char* data, int bytes) {
  RecordBatch& batch = static_cast<TlsSession*>(openssl::api().bio_data(bio))->outgoing_;
  if (std::cmp_greater(bytes, batch.room().size())) return -1;
  std::copy_n(data, bytes, batch.room().data());
  batch.grow(bytes);
  return bytes;
}

// This takes the place of checking a chain of authorities. OpenSSL still checks that the other side has the private
// key, and shake_hands() then asks whether the fingerprint is known.
int TlsSession::Setup::note_certificate(openssl::Chain* chain, void* /*unused*/) {
  const openssl::Api& ssl = openssl::api();
  TlsSession& self = behind(static_cast<openssl::Session*>(ssl.chain_data(chain, ssl.index_of_session())));
  try {
    self.their_fingerprint_ = fingerprint_of(ssl.first_of(chain));
  } catch (const std::bad_alloc&) {
    return 0;  // No exception may pass through OpenSSL.
  }
  return std::holds_alternative<Certified>(self.proof_) && !self.their_fingerprint_.empty() ? 1 : 0;
}

const TlsSession::Setup& TlsSession::setup() {
  static const Setup made;
  return made;
}

void prepare_tls() { TlsSession::setup(); }

TlsSession& TlsSession::behind(const openssl::Session* session) {
  return *static_cast<TlsSession*>(openssl::api().bio_data(openssl::api().bio_of(session)));
}

int TlsSession::give_key(const openssl::Session* session, openssl::SharedKey** key) {
  const openssl::Api& ssl = openssl::api();
  const Key& own = std::get<Key>(behind(session).proof_);
  openssl::Owned<openssl::SharedKey> made(ssl.new_shared_key());
  if (!made || ssl.set_key_bytes(made.get(), own.data(), own.size()) != 1 ||
      ssl.set_key_suite(made.get(), setup().suite) != 1 || ssl.set_key_version(made.get(), openssl::kTls13) != 1)
    return 0;
  *key = made.release();
  return 1;
}

TlsSession::TlsSession(Proof proof, Side side, RecordBatch& incoming, RecordBatch& outgoing)
    : proof_(std::move(proof)), incoming_(incoming), outgoing_(outgoing), session_(ssl_.new_session(setup().context)) {
  using openssl::Session;
  Session* session = session_.get();
  openssl::Bio* bio = session ? ssl_.new_bio(setup().bio_method) : nullptr;
  if (!bio) throw std::system_error(ENOMEM, std::generic_category(), "starting a TLS connection");
  ssl_.set_bio_data(bio, this);
  ssl_.set_bio_ready(bio, 1);
  ssl_.set_bio(session, bio, bio);
  (side == Side::Dialling ? ssl_.be_client : ssl_.be_server)(session);
  const auto* certified = std::get_if<Certified>(&proof_);
  if (certified || side == Side::Dialling) ssl_.set_verify(session, openssl::kDemandCertificate, nullptr);
  if (certified) {
    if (!certified->own->show_in(session))
      throw openssl::Unusable("its policy (OPENSSL_CONF) refuses a P-256 key (" + openssl::take_reason() + ")");
    return;
  }
  ssl_.on_client_key(session, [](Session* asking, const openssl::Digest* /*unused*/, const char** name,
                                 std::size_t* name_bytes, openssl::SharedKey** key) {
    *name = kKeyIdentity.data();
    *name_bytes = kKeyIdentity.size();
    return give_key(asking, key);
  });
  ssl_.on_server_key(session, [](Session* asking, const char* name, std::size_t name_bytes, openssl::SharedKey** key) {
    *key = nullptr;
    return std::string_view(name, name_bytes) == kKeyIdentity ? give_key(asking, key) : 1;
  });
}

bool TlsSession::has_seen_key() const { return ssl_.used_shared_key(session_.get()) == 1; }

TlsSession::State TlsSession::shake_hands() {
  starved_ = false;
  ssl_.clear_errors();
  if (ssl_.handshake(session_.get()) != 1) return starved_ ? State::UnderWay : judge_failure();
  const auto* certified = std::get_if<Certified>(&proof_);
  const bool known =
      certified ? !their_fingerprint_.empty() && certified->is_known(their_fingerprint_) : has_seen_key();
  return known ? State::Done : State::Unknown;
}

// A server answers a wrong key with one of these two alerts, depending on its version of OpenSSL.
TlsSession::State TlsSession::judge_failure() {
  reason_ = openssl::take_reason();
  const bool is_about_key = reason_.ends_with("alert illegal parameter") || reason_.ends_with("alert decrypt error");
  return is_about_key && std::holds_alternative<Key>(proof_) ? State::WrongKey : State::Refused;
}

bool TlsSession::encrypt(std::span<const char> content) {
  const int bytes = static_cast<int>(content.size());
  if (ssl_.write(session_.get(), content.data(), bytes) == bytes) return true;
  ssl_.clear_errors();
  return false;
}

bool TlsSession::change_key() { return ssl_.update_key(session_.get(), openssl::kOnlyOwnKey) == 1; }

std::optional<std::size_t> TlsSession::decrypt(std::span<char> out) {
  starved_ = false;
  const int bytes =
      ssl_.read(session_.get(), out.data(), static_cast<int>(std::min(out.size(), RecordBatch::kRecordContent)));
  if (bytes > 0 || starved_) return std::max(bytes, 0);
  ssl_.clear_errors();
  return std::nullopt;
}

bool TlsSession::has_input() const { return !incoming_.empty() || ssl_.unread_bytes(session_.get()) > 0; }

}  // namespace shoal::comm
